"""What users do with runs and models."""
