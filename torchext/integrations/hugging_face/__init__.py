"""`attn_implementation="ext"` and `experts_implementation="ext"` in transformers."""

from transformers import masking_utils
from transformers.integrations import finegrained_fp8, moe
from transformers.modeling_utils import AttentionInterface

from torchext.integrations.hugging_face import own_attention
from torchext.integrations.hugging_face.attention_layers import attention
from torchext.integrations.hugging_face.expert_layers import experts, fp8_experts
from torchext.integrations.hugging_face.lazy_mask import mask

AttentionInterface.register("ext", attention)
masking_utils.AttentionMaskInterface.register("ext", mask)
moe.ExpertsInterface.register("ext", experts)
finegrained_fp8.FP8ExpertsInterface.register("ext", fp8_experts)
own_attention.check_models_as_they_are_built()
