"""What formats and policies cost a Transformers model, in KL and in recall."""
