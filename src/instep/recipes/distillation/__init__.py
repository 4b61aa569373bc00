"""Knowledge distillation: a student model learns a teacher's next-token distributions."""
