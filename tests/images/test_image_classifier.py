"""`ImageClassifier` from scratch: what it learns, and what `fit` is given."""

import keras
import numpy as np
import pytest
from keras import ops
from marks import rehearsed_on_jax
from pictures import LABELS, TINY, class_folders, photo, stripes
from support import TESTS, array, assert_close

import keras_xformer as kx
from keras_xformer.layers.augmentation import AUGMENTATIONS, augmented

IMAGES, NAMES = stripes(16)
PIXELS = np.repeat(IMAGES[..., None], 3, axis=3)


def new_model(labels=LABELS, eager=True, **options):
    keras.utils.set_random_seed(0)
    model = kx.ImageClassifier(labels, **TINY | options)
    model.compile(run_eagerly=eager)
    return model


def rows(dataset):
    for index in range(len(dataset)):
        yield from zip(*dataset[index], strict=True)


@pytest.mark.every_backend
def test_it_learns_from_a_folder(tmp_path):
    model = new_model(eager=False, augment=AUGMENTATIONS)
    history = model.fit(class_folders(tmp_path, 32), batch_size=4, epochs=6, verbose=0).history
    assert history["accuracy"][-1] == 1
    images, names = stripes(4, size=30, seed=1)
    assert [found.label for found in model.classify(images)] == names
    model.save(tmp_path / "m.keras")
    loaded = kx.load(tmp_path / "m.keras")
    assert (loaded.augment, loaded.image_processing) == (model.augment, model.image_processing)
    assert_close(loaded(PIXELS[:4]), model.predict(IMAGES[:4]), 1e-4)


@pytest.mark.parametrize("suffix", [".keras", ".onnx"])
def test_the_files_of_version_4(suffix):
    model = kx.load(TESTS / f"golden/4/image_classifier{suffix}")
    assert model.classify(IMAGES[:2]) == [
        ("across", pytest.approx(0.956951, abs=1e-4)),
        ("down", pytest.approx(0.961200, abs=1e-4)),
    ]


def test_results_agree_with_the_logits():
    model = new_model("a b c".split())
    logits = array(model(PIXELS))
    assert_close(model.predict(list(IMAGES), batch_size=5), logits)
    assert_close(model.predict(model.dataset(IMAGES, [0] * 16, 8), verbose=0), logits)
    assert_close(model.probabilities(IMAGES), ops.softmax(logits))
    ranked = [[x.label for x in row] for row in model.classify(IMAGES, top_k=2)]
    assert ranked == [["abc"[i] for i in np.argsort(-row)[:2]] for row in logits]
    true = np.arange(16) % 3
    accuracy = pytest.approx((logits.argmax(axis=1) == true).mean())
    assert model.score(iter(IMAGES), true)["accuracy"] == accuracy
    assert model.evaluate(IMAGES, np.eye(3)[true], verbose=0)[1] == accuracy


def test_several_labels_and_soft_labels():
    model = new_model(multi_label=True)
    targets = [[], ["down"], ["across", "down"]]
    found = {x.tobytes(): y.tolist() for x, y in rows(model.dataset(IMAGES[:3], targets))}
    assert [found[x.tobytes()] for x in PIXELS[:3]] == [[0, 0], [0, 1], [1, 1]]
    model.head.set_weights([np.zeros((16, 2)), np.array([-1, 1])])
    assert model.classify(IMAGES[:1]) == [[("down", pytest.approx(1 / (1 + np.exp(-1))))]]
    assert model.score(IMAGES[:3], targets)["accuracy"] == pytest.approx(1 / 3)
    ((_, soft),) = rows(new_model().dataset(IMAGES[:1], [{"down": 0.75, "across": 0.25}]))
    assert soft.tolist() == [0.25, 0.75]


def test_weights_and_a_split_follow_their_images(monkeypatch):
    seen = {}
    monkeypatch.setattr(keras.Model, "fit", lambda self, x, **others: seen.update(others, x=x))
    images, weights = [*IMAGES, *IMAGES], np.arange(32) + 1  # Each image comes twice.
    options = {"validation_split": 0.25, "class_weight": {"down": 100}, "sample_weight": weights}
    new_model().fit(images, NAMES * 2, 5, **options)
    training, held_out = (list(rows(seen[name])) for name in ("x", "validation_data"))
    assert (len(training), len(held_out)) == (24, 8)
    assert not {x.tobytes() for x, *_ in training} & {x.tobytes() for x, *_ in held_out}
    for pixels, label, weight in training:
        place = int(weight / (100 if label else 1)) - 1
        assert label == place % 2
        assert (pixels == PIXELS[place % 16]).all()


def test_what_fit_refuses():
    model = new_model()
    for images in (IMAGES[:3], iter(IMAGES[:3]), iter(IMAGES[:5])):
        with pytest.raises(ValueError, match=r"There are \d images( or more)? and 4 labels"):
            model.fit(images, NAMES[:4])
    with pytest.raises(ValueError, match="The images came alone"):
        model.fit(IMAGES)
    with pytest.raises(ValueError, match="Image 2 has 2 labels"):
        model.fit(IMAGES[:2], ["down", LABELS])
    with pytest.raises(kx.InputError, match="Image 2 has floats from"):
        model.fit([IMAGES[0], IMAGES[1] * 1.0], NAMES[:2])
    for batch in (PIXELS / 255, PIXELS[:, :8]):
        with pytest.raises(ValueError, match=r"uint8 pixels of shape \(batch, 12, 12, 3\)"):
            model(batch)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image_size": 0}, "size must be a number from 1 to 4,096"),
        ({"image_size": (8, 8, 3)}, "or a height and a width"),
        ({"channels": 2}, "`channels` must be 1 or 3"),
        ({"augment": ["rotate"]}, "`augment` must list some of shift, zoom"),
        ({"augment": True}, "`augment` must list"),
        ({"pooling": "max"}, "`pooling` must be one of"),
        ({"max_length": 9}, "`max_length` is for text"),
        ({"image_processing": {"size": 8}}, "`image_size` and `channels` cannot be set"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        new_model(**arguments)


def test_pipelines_of_paths_and_of_pixels(tmp_path):
    tf = pytest.importorskip("tensorflow")
    model, (paths, names) = new_model(), kx.read_images(class_folders(tmp_path, 16))
    expected = pytest.approx(model.evaluate(IMAGES, NAMES, verbose=0), abs=1e-5)
    for columns in ((paths, names), (PIXELS, np.arange(16) % 2)):
        pipeline = tf.data.Dataset.from_tensor_slices(columns).batch(8)
        assert model.evaluate(pipeline, verbose=0) == expected


def changed(names, image, count=64):
    batch = ops.convert_to_tensor(np.repeat(np.float32(image)[None], count, axis=0))
    return array(augmented(batch, names, keras.random.SeedGenerator(0)))


@pytest.mark.every_backend
@rehearsed_on_jax
def test_the_default_moves_an_image_a_little_and_never_mirrors_it():
    image = np.asarray(photo(28, 50))
    padded = np.pad(image, ((1, 1), (2, 2), (0, 0)), "edge")
    shifts = {padded[i : i + 28, j : j + 50].tobytes() for i in range(3) for j in range(5)}
    found = {np.uint8(x).tobytes() for x in changed(new_model().augment, image)}
    assert found <= shifts
    assert len(found) > 8
    flipped = {np.uint8(x).tobytes() for x in changed(["flip"], image)}
    assert flipped == {image.tobytes(), image[:, ::-1].tobytes()}
    for name in ("zoom", "light"):
        found = changed([name], image)
        assert len({x.tobytes() for x in found}) > 8
        assert min(np.corrcoef(x.ravel(), image.ravel())[0, 1] for x in found) > 0.7
        assert 0 <= found.min() < found.max() <= 255


def test_augmentation_is_for_training_only():
    model = new_model(augment=AUGMENTATIONS)
    plain = array(model(PIXELS))
    assert np.abs(array(model(PIXELS, training=True)) - plain).max() > 1e-3
    assert_close(model(PIXELS), plain, 0)
    model.augment = None
    assert_close(model(PIXELS, training=True), plain)


@pytest.mark.slow
def test_a_resumed_run_draws_the_same_changes(tmp_path):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if self.model.optimizer.iterations == 3:
                raise KeyboardInterrupt

    def trained(*callbacks, images=IMAGES):
        model = new_model(augment=AUGMENTATIONS)
        model.fit(images, NAMES, 8, epochs=2, callbacks=list(callbacks), verbose=0)
        return model.get_weights()

    with pytest.raises(KeyboardInterrupt):
        trained(Stop(), kx.TrainingRun(tmp_path, save_minutes=0))
    with pytest.raises(ValueError, match="data"):
        trained(kx.TrainingRun(tmp_path, resume=True), images=255 - IMAGES)
    np.testing.assert_equal(trained(kx.TrainingRun(tmp_path, resume=True)), trained())


@pytest.mark.parametrize("last", [[], [keras.layers.Reshape((-1, 4))], [keras.layers.Flatten()]])
def test_an_own_network_gives_patches_or_one_vector(last):
    first = [keras.Input((12, 10, 1)), keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(4, 3)]
    model = kx.ImageClassifier(LABELS, network=keras.Sequential([*first, *last]))
    assert model.processor.specs[0].shape == ("batch", 12, 10, 1)
    vectors = array(model.network(np.float32(IMAGES[:, :, :10, None])))
    kernel, bias = model.head.get_weights()
    expected = vectors.reshape(16, -1, len(kernel)).mean(axis=1) @ kernel + bias
    assert_close(model.predict(IMAGES[:, :, :10]), expected, 1e-4)
    with pytest.raises(ValueError, match=r"takes images of shape \(12, 10, 1\), not \(28, 28, 1\)"):
        kx.ImageClassifier(LABELS, network=model.network, image_size=28)


@pytest.mark.parametrize("shape", [(12, 12, 3), (None, None, 3), None])
def test_a_sequential_network_is_stored_and_copied(shape, tmp_path):
    first = [keras.Input(shape)] if shape else []
    network = keras.Sequential([*first, keras.layers.Conv2D(4, 3)])
    model = kx.ImageClassifier(LABELS, network=network, image_size=12)
    model.save(tmp_path / "m.keras")
    copy = kx.ImageClassifier.from_pretrained(model, labels=LABELS)
    for other in (kx.load(tmp_path / "m.keras"), copy):
        assert_close(other(PIXELS), model(PIXELS))


@keras.saving.register_keras_serializable("tests")
class WithStem(keras.Model):
    def __init__(self, stem, **kwargs):
        super().__init__(**kwargs)
        self.stem = keras.saving.deserialize_keras_object(stem) if isinstance(stem, dict) else stem
        self.block = kx.EncoderBlock(2, 8)

    def call(self, x):
        return self.block(keras.ops.reshape(self.stem(x), (-1, 9, 8)))

    def get_config(self):
        return {"name": self.name, "stem": keras.saving.serialize_keras_object(self.stem)}


@pytest.mark.parametrize("place", ["sequential", "functional", "subclassed", "feed_forward"])
def test_a_sequential_inside_a_network_is_stored(place, tmp_path):
    layers, pixels = keras.layers, keras.Input((12, 12, 3))
    stem = keras.Sequential([keras.Input((None, None, 3)), layers.Conv2D(8, 4, 4)])
    if place == "sequential":
        network = keras.Sequential([pixels, stem])
    elif place == "functional":
        network = keras.Model(pixels, stem(pixels))
    elif place == "subclassed":
        network = WithStem(stem)
    else:
        own = keras.Sequential([keras.Input((None, 8)), layers.Dense(8)])
        patches = [layers.Conv2D(8, 4, 4), layers.Reshape((9, 8))]
        network = keras.Sequential([pixels, *patches, kx.EncoderBlock(2, feed_forward=own)])
    model = kx.ImageClassifier(LABELS, network=network, image_size=12)
    model.save(tmp_path / "m.keras")
    assert_close(kx.load(tmp_path / "m.keras")(PIXELS), model(PIXELS))


def test_freezing_lora_and_a_new_label():
    source = kx.load(TESTS / "golden/4/image_classifier.keras", compile=False)
    model = kx.ImageClassifier.from_pretrained(source, labels=["down", "new", "across"], augment=())
    assert_close(model.predict(IMAGES)[:, [2, 0]], source.predict(IMAGES))
    model.enable_lora(2)
    assert {x.name for x in model.network.trainable_weights} == {"lora_kernel_a", "lora_kernel_b"}
    other = kx.ImageClassifier.from_pretrained(source, labels=["x", "y"])
    assert other.image_processing == source.image_processing
    other.freeze_encoder()
    assert [*map(id, other.trainable_weights)] == [*map(id, other.head.weights)]
    with pytest.raises(ValueError, match="reads text, so it cannot start from one for"):
        kx.Classifier.from_pretrained(source, labels=LABELS)
