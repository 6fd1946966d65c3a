"""Calling the commands, and reading what they leave."""

from iou_d2.cli.main import main

ALL = "cascade,integral,iterative,ohem,libra,pisa,iou_net,iou_net_plus,soft_nms"


def evaluate(run, output, *arguments):
    config = str(run / "config.yaml")
    assert (
        main(
            [
                "train",
                "--config-file",
                config,
                "--eval-only",
                f"train.output_dir={output}",
                *arguments,
            ]
        )
        == 0
    )
    return output


def predict(run, source, output, *arguments):
    return main(["predict", str(run), str(source), "--output", str(output), *map(str, arguments)])


def tree(folder):
    return {
        x: x.read_bytes()
        for x in folder.rglob("*")
        if x.is_file() and x.name not in (".iou_d2_lock", "log.txt")
    }


def refine(run, boxes, output, *arguments):
    return main(["refine", str(run), str(boxes), "--output", str(output), *map(str, arguments)])
