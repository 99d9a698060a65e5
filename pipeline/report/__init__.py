"""Shows records to people. Names from models and configs are only ever text here."""
