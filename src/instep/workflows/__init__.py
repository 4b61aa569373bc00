"""What users do with runs and models: chat, compare, evaluate, export, plan, report, and the pipeline."""
