"""Files in llama.cpp's terms: running those that other tools wrote, and how it would run ours."""
