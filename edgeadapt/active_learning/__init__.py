"""Active learning: sample a pool of frames, embed it, and select the frames to label."""
