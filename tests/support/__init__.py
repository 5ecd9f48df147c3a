"""What the tests share: tiny models, real servers, a loopback hub and faults."""
