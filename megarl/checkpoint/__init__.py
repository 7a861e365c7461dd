"""Reading and writing models in Hugging Face and Megatron format, converting between them, and quantizing."""
