"""Asking a language model about as few rows as will do."""
