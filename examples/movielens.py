"""Rating prediction on MovieLens latest-small (GroupLens; Harper and Konstan, 2015).

    python examples/movielens.py ratings.csv

Split in time, as in Singleshot (Traoré, Berar and Rakotomamonjy, 2019): the first 70% of the months
train a non-negative Tucker model of month x movie x user, with zeros where there is no rating, in
batch and online. The paper does not say how later months get their factor rows. Here they take
each user's mean row over the months in which that user rated, so no test rating is used. The test
set is the later ratings by known users of known movies. The zeros pull such a model far below the
rating scale, so for MAE and RMSE a straight line, fitted to the training ratings, maps it to stars.

Split at random: 80% of the ratings train models of the observed entries alone.

MAP is mean average precision. For each user, it ranks all movies that the user did not rate in
training, and those rated 4 or more in the test set are relevant. MAE and RMSE are in stars, with
predictions clipped to the rating scale.

Needs pip install ".[sparse]".
"""

import argparse
import time
from functools import partial

import numpy as np
import pandas as pd

import dtensor as dt

MODES = ["month", "movie", "user"]
LIKED = 4.0
SCALE = 0.5, 5.0


def read(path):
    ratings = pd.read_csv(path).rename(columns={"userId": "user", "movieId": "movie"})
    dates = pd.to_datetime(ratings["timestamp"], unit="s").dt
    return ratings.assign(month=12 * dates.year + dates.month)[[*MODES, "rating"]]


def numbered(ratings, training):
    """The training and test sets, with positions for labels. An unknown month is -1."""
    codes = {m: pd.Index(np.unique(ratings[m][training])).get_indexer(ratings[m]) for m in MODES}
    ratings = ratings.assign(**codes)
    known = (ratings["user"] >= 0) & (ratings["movie"] >= 0)
    return ratings[training], ratings[~training & known]


def mean_average_precision(scores, train, test):
    """`scores` is a matrix of users by movies. Ties are broken at random."""
    scores = np.array(scores, float)
    scores[train["user"], train["movie"]] = -np.inf
    ties = np.random.default_rng(0).random(scores.shape[1])
    precisions = []
    for user, movies in test[test["rating"] >= LIKED].groupby("user")["movie"]:
        places = 1 + np.flatnonzero(np.isin(np.lexsort((ties, -scores[user])), movies))
        precisions.append(np.mean(np.arange(1, len(places) + 1) / places))
    return np.mean(precisions)


def baselines(train):
    """Each gives a matrix of users by movies."""
    user, movie, rating = (train[name].to_numpy() for name in ("user", "movie", "rating"))
    mean, shape = rating.mean(), (user.max() + 1, movie.max() + 1)

    def offsets(index, residuals):  # as if each had five more ratings, at no offset
        return np.bincount(index, residuals) / (np.bincount(index) + 5)

    def biases():
        by_user = np.zeros(shape[0])
        for _ in range(10):
            by_movie = offsets(movie, rating - mean - by_user[user])
            by_user = offsets(user, rating - mean - by_movie[movie])
        return mean + by_user[:, None] + by_movie

    return {
        "global mean": lambda: np.full(shape, mean),
        "movie mean": lambda: np.broadcast_to(mean + offsets(movie, rating - mean), shape),
        "user and movie biases": biases,
        "most rated (ranks only)": lambda: np.broadcast_to(np.bincount(movie), shape),
    }


def by_user_and_movie(model, train):
    """The model's mean over the months in which each user rated, weighted by ratings."""
    head, (months, movies, users) = model
    when = pd.DataFrame(months[train["month"]]).groupby(train["user"].to_numpy()).mean().to_numpy()
    if head.ndim == 1:
        return (head * when * users) @ movies.T
    return np.einsum("tmu,it,iu->im", head, when, users) @ movies.T


def online(x, rank, method):
    """Starts from half of the months, and then takes a year at a time."""
    stream = dt.OnlineTucker(rank, method=method, nonnegative=True, progress=False)
    half = max(len(x) // 2, rank)
    stream.partial_fit(x[:half])
    for start in range(half, len(x), 12):
        stream.partial_fit(x[start : start + 12], mode="month")
    return stream.model


def in_stars(scores, train):
    """The straight line from scores to training ratings that fits best."""
    line = np.polyfit(scores[train["user"], train["movie"]], train["rating"], 1)
    return np.polyval(line, scores)


def compare(fits, train, test, zeros):
    rows = {}
    for name, fit in (fits | baselines(train)).items():
        began = time.perf_counter()
        result = fit()
        seconds = time.perf_counter() - began
        scores = by_user_and_movie(result, train) if name in fits else result
        stars = in_stars(scores, train) if name in fits and zeros else scores
        predicted = stars[test["user"], test["movie"]]
        if name in fits and not zeros:  # where the month is known, the model answers for it
            predicted = np.where(test["month"] >= 0, result.at(test[MODES].to_numpy()), predicted)
        errors = predicted.clip(*SCALE) - test["rating"].to_numpy()
        errors = np.nan if name.endswith("(ranks only)") else errors
        rows[name] = {
            "MAP": mean_average_precision(scores, train, test),
            "MAE": np.mean(np.abs(errors)),
            "RMSE": np.sqrt(np.mean(errors**2)),
            "seconds": seconds,
        }
    table = pd.DataFrame(rows).T
    print(f"{len(train):,} ratings to train, {len(test):,} to test")
    print(table.to_string(float_format="{:.4f}".format, na_rep="-"), end="\n\n")
    return table


def split_in_time(ratings, rank):
    months = np.unique(ratings["month"])
    train, test = numbered(ratings, ratings["month"] < months[int(0.7 * len(months))])
    x = dt.from_frame(train, MODES, "rating")
    batch = partial(dt.tucker, x, rank, nonnegative=True, progress=False)
    fits = {
        "Singleshot": partial(batch, method="singleshot"),
        "Singleshot, inexact": partial(batch, method="singleshot-inexact"),
        "Singleshot, online": partial(online, x, rank, "singleshot"),
        "default Tucker": batch,
        "default Tucker, online": partial(online, x, rank, "auto"),
    }
    print("Split in time, non-negative, absent entries are zeros")
    return compare(fits, train, test, zeros=True)


def split_at_random(ratings, rank):
    train, test = numbered(ratings, np.random.default_rng(0).random(len(ratings)) < 0.8)
    x = dt.from_frame(train, MODES, "rating", absent="missing")
    fits = {
        "CP": partial(dt.cp, x, rank, progress=False),
        "Tucker": partial(dt.tucker, x, rank, progress=False),
    }
    print("Split at random, observed entries only")
    return compare(fits, train, test, zeros=False)


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ratings", help="MovieLens's ratings.csv")
    parser.add_argument("--rank", type=int, default=5, help="of every mode (5, as in the paper)")
    args = parser.parse_args(argv)
    ratings = read(args.ratings)
    return split_in_time(ratings, args.rank), split_at_random(ratings, args.rank)


if __name__ == "__main__":
    main()
