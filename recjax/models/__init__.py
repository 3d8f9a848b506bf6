"""Dense NNX modules that turn dense features and activations into a logit per sample and label."""

MODELS = {
    "dlrm": "recjax.models.dlrm:DLRM",
    "dcn_v2": "recjax.models.dcn:DLRMDCNv2",
    "wide_deep": "recjax.models.wide_deep:WideDeep",
    "deepfm": "recjax.models.deepfm:DeepFM",
    "xdeepfm": "recjax.models.xdeepfm:XDeepFM",
    "autoint": "recjax.models.autoint:AutoInt",
    "finalmlp": "recjax.models.finalmlp:FinalMLP",
    "dcn_v2_parallel": "recjax.models.dcn:ParallelDCNv2",
    "shared_bottom": "recjax.models.shared_bottom:SharedBottom",
    "mmoe": "recjax.models.mmoe:MMoE",
    "ple": "recjax.models.ple:PLE",
    "din": "recjax.models.sequential.din:DIN",
    "sasrec": "recjax.models.sequential.sasrec:SASRec",
    "hstu": "recjax.models.sequential.hstu:HSTU",
}
"""The class that each built-in `model.kind` stands for."""
