"""Language models: from text to the states that their softmax layer multiplies."""
