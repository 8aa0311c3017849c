"""Models of timm, transformers and sentence-transformers whose program is one call on a picture or a text."""
