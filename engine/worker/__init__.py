"""What runs in a rank: start-up, the step loop, the model runner and the sampler."""
