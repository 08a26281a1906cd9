"""Image input: file discovery, decoding, color conversion, resizing and regions."""
