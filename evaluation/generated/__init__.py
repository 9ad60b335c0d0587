"""Cases with known answers, generated from the models of transformers."""
