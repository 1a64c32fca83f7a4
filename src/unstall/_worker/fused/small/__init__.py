"""Small images, such as CIFAR's and MNIST's, a batch at a time. For these, Python's overhead is nearly all the cost."""
