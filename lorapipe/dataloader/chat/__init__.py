"""Conversations: their messages in one form, the named templates, and which tokens are the replies."""
