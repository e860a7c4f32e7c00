"""tightkv for Hugging Face Transformers: a drop-in cache, and a document to put questions to."""

from tightkv.transformers._cache import TightCache
from tightkv.transformers._documents.context import Context
from tightkv.transformers._documents.conversation import Conversation
from tightkv.transformers._store import ModelStore

__all__ = ["Context", "Conversation", "ModelStore", "TightCache"]
