import importlib

import numpy as np
import pytest

pd = pytest.importorskip("pandas")
pytest.importorskip("sparse")
pytest.importorskip("xarray")
movielens = importlib.import_module("examples.movielens")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_mean_average_precision_by_hand():
    train = pd.DataFrame({"user": [0], "movie": [0]})
    test = pd.DataFrame({"user": [0, 0, 0, 1], "movie": [1, 2, 3, 1], "rating": [5, 1, 4, 4]})
    found = movielens.mean_average_precision([[4, 3, 2, 1]] * 2, train, test)
    assert found == pytest.approx(((1 + 2 / 3) / 2 + 1 / 2) / 2)


def test_the_example_on_made_up_ratings(tmp_path):
    rng = np.random.default_rng(0)
    user, movie = np.nonzero(rng.random((60, 80)) < 0.9 / np.arange(1, 81) ** 0.4)
    stars = 3.2 + rng.normal(0, 0.6, 60)[user] + rng.normal(0, 0.6, 80)[movie]
    columns = {"userId": 3 * user, "movieId": 7 * movie, "rating": stars.clip(0.5, 5)}
    times = rng.integers(0, 10**8, len(user))
    pd.DataFrame(columns | {"timestamp": times}).to_csv(tmp_path / "ratings.csv")
    in_time, at_random = movielens.main([str(tmp_path / "ratings.csv"), "--rank", "2"])
    # The paper's online update forgets, so on so few ratings it can fall to chance.
    assert in_time["MAP"]["Singleshot, online"] > 0
    remembering = in_time["MAP"].iloc[:5].drop("Singleshot, online")
    assert (remembering > 1.5 * in_time["MAP"]["global mean"]).all()
    assert (at_random["RMSE"][["CP", "Tucker"]] < 0.6 * at_random["RMSE"]["global mean"]).all()


def test_default_fits_beat_the_global_mean(data):
    ratings = movielens.read(data / "movielens/ratings.csv")
    rmse = movielens.split_at_random(ratings, 2)["RMSE"]
    assert max(rmse["CP"], rmse["Tucker"]) < 0.9 * rmse["global mean"]
