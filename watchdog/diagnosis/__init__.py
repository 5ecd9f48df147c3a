"""From evidence to a report. Nothing here touches the machine."""
