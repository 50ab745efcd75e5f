"""What we assume about transformers, peft and accelerate. Their private names are touched here."""
