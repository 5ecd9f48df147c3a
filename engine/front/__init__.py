"""What runs in the front process, without torch: text in, ranks coordinated, text out."""
