"""From a conversation to its tokens and the mask of what the assistant generates."""
