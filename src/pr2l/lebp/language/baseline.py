"""The nearest-neighbor baseline, which predicts the plan of the most similar training instruction."""

from collections.abc import Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from pr2l.lebp.language.annotations import Annotation
from pr2l.lebp.language.plans import Plan

# Larger than any cosine similarity, so a plan whose objects are all in the room always ranks higher.
_FEASIBILITY_BONUS = 2


def find_nearest_plans(references: Sequence[Annotation], queries: Sequence[Annotation]) -> list[Plan]:
    """Return each query's nearest plan, by the cosine similarity of TF-IDF unigrams and bigrams."""
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    reference_texts = (" ".join(reference.sentences) for reference in references)
    reference_matrix = vectorizer.fit_transform(reference_texts).T.tocsr()
    query_vectors = vectorizer.transform(" ".join(query.sentences) for query in queries)
    required_types = [{step.target for step in reference.plan} for reference in references]
    is_feasible_by_room = {
        room_types: np.array([object_types <= room_types for object_types in required_types])
        for room_types in {query.room_types for query in queries}
    }
    plans = []
    for query, vector in zip(queries, query_vectors, strict=True):
        similarities = (vector @ reference_matrix).toarray()[0]
        scores = similarities + _FEASIBILITY_BONUS * is_feasible_by_room[query.room_types]
        plans.append(references[int(np.argmax(scores))].plan)
    return plans
