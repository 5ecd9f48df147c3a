"""Reading what people paste: decoding, sifting, and the story that the lines tell."""
