"""Chat formatting: from a conversation to its tokens, and to the mask of those that the assistant generates."""
