"""The rules by which TensorFlow Serving's REST API answers `:predict` with `inputs`.

They are those of its `util/json_tensor.cc` and `model_servers/http_rest_api_handler.cc`. As there,
the SavedModel runs in a session, through the tensors that its signature names.
"""

import json

import numpy as np
import tensorflow as tf

# A JSON value is never converted, except from an integer to a float.
_JSON_TYPES = {
    tf.string: (str,),
    tf.bool: (bool,),
    tf.int32: (int,),
    tf.int64: (int,),
    tf.float32: (int, float),
    tf.float64: (int, float),
}


class RestApi:
    def __init__(self, folder):
        self._session = tf.compat.v1.Session(graph=tf.Graph())
        with self._session.graph.as_default():
            graph = tf.compat.v1.saved_model.load(self._session, ["serve"], str(folder))
        self._signatures = graph.signature_def

    def predict(self, body):
        """Each input of the signature is looked up in the request, so its defaults go unused."""
        request = json.loads(body)
        name = request.get("signature_name") or "serving_default"
        if name not in self._signatures:
            raise ValueError(f"There is no signature {name}.")
        signature, feeds = self._signatures[name], {}
        for name, info in signature.inputs.items():
            if name not in request["inputs"]:
                raise ValueError(f"Missing named input: {name}")
            values, dtype = np.array(request["inputs"][name], object), tf.as_dtype(info.dtype)
            if any(type(value) not in _JSON_TYPES[dtype] for value in values.flat):
                raise ValueError(f"{name} is not of the type {dtype.name}.")
            feeds[info.name] = values.astype(dtype.as_numpy_dtype)
        found = self._session.run({name: x.name for name, x in signature.outputs.items()}, feeds)
        lists = {name: value.tolist() for name, value in found.items()}
        outputs = lists if len(lists) > 1 else lists.popitem()[1]
        return json.loads(json.dumps({"outputs": outputs}, default=bytes.decode))
