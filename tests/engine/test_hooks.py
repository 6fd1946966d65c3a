from torch.testing import assert_close

from tests.support import runs


def test_patience_ends_a_run_with_its_best_weights(train, tmp_path):
    settings = ["optimizer.lr=0.0", "train.max_iter=100", "train.eval_period=2", "train.patience=2"]
    assert train(tmp_path, *settings) == 0
    assert max(x["iteration"] for x in runs.history(tmp_path)) < 50
    assert_close(runs.weights(tmp_path), runs.weights(tmp_path, "model_best.pth"))
