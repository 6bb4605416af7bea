from torchext.attention import op
