"""FlashInfer's attention API, on top of pagewarp's own."""
