"""fastmsa inside other codebases: patching ALMT-family models, and adapters for MMSA."""
