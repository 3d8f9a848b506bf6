"""Dense NNX modules that turn dense features and activations into a logit per sample and label."""

MODELS = {
    "dlrm": "recjax.models.dlrm:DLRM",
    "dcn_v2": "recjax.models.dcn:DLRMDCNv2",
    "wide_deep": "recjax.models.wide_deep:WideDeep",
}
"""The class that each built-in `model.kind` stands for."""
