"""Documents and chats. They are built on the cache, which knows nothing of them."""
