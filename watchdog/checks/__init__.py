"""`stallwatch check`: whether a host is fit to serve."""
