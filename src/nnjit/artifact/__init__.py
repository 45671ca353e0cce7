"""What the compiler produces and the runtime consumes: code, a plan and weights, with their binary layouts."""
