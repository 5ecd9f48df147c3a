"""The bodies of trials.

This folder is copied and run under any job's interpreter, so it imports nothing else of stallwatch.
"""
