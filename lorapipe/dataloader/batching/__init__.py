"""From tokenized rows to steps: mixing datasets, sampling and packing micro-batches."""
