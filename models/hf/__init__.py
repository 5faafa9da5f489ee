"""Reading and writing Hugging Face's formats: `config.json`, safetensors files and PEFT adapters."""
