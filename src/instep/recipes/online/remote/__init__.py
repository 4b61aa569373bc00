"""--rollout-url: rollouts in a vLLM server, which is given the policy's weights after each step."""
