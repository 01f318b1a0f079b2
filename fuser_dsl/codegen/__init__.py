"""From a loop nest to TIR, and through TVM to a shared library. The only home of TVM."""
