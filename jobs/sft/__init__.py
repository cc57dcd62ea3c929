"""Fine-tune a model on instructions or chats, with loss on the answers alone."""
