"""TRL's loss on some rows, from one step of its own trainer that changes nothing."""

from tests.support.tiny import byte_tokenizer


def trl_loss(method, model, rows, folder, arguments=None, after_making=None, **settings):
    import trl
    from datasets import Dataset
    from trl.experimental import cpo

    module, name = cpo if method == "cpo" else trl, method.upper()
    settings = {"per_device_train_batch_size": len(rows), "train_sampling_strategy": "sequential"} | settings
    settings |= {"max_steps": 1, "learning_rate": 0.0, "use_cpu": True, "bf16": False, "report_to": "none"}
    config = getattr(module, f"{name}Config")(str(folder / "trl"), save_strategy="no", **settings)
    tokenizer = byte_tokenizer()
    tokenizer.pad_token, tokenizer.bos_token = "<|im_start|>", None
    data = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
    trainer = getattr(module, f"{name}Trainer")(model, args=config, **data, **(arguments or {}))
    if after_making:
        after_making(trainer)
    return trainer.train().training_loss
