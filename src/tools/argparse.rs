//! The grammar of Python's argparse, which KoboldCpp and vLLM share.
