"""Chat templates: the built-in ones, rendering a conversation, and finding the replies in its text."""
