"""The fake worker's answers to the requests of scoring. As it is, it has no real calls."""

from torchmedic.records.protocol import score
from torchmedic.records.scores import Sample

ANSWERS = {
    score.ListRealCalls: lambda worker: score.RealCalls([], None),
    score.SaveReference: lambda worker, **fields: [Sample(1.0)],
    score.ScoreCall: lambda worker, **fields: [Sample(1.0)],
    score.MeasureHarm: lambda worker, **fields: [0.0],
    score.InspectWeights: lambda worker: score.Weights(1000, {}),
    score.SetPrecisions: lambda worker, **fields: None,
    score.FingerprintWeights: lambda worker: "made-up",
}
