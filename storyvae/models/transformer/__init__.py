"""The papers' ideas on a pretrained Llama-architecture decoder, which LoRA adapts."""
