"""One model on one device. Start reading at `engine.engine`."""
