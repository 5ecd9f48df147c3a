class DefaultModelLoader:
    def get_all_weights(self):
        for name in "abc":
            yield name, memoryview(bytes(1000))
