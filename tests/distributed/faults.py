import os
import threading

import torch.distributed as dist


def spoil_link_from_2_to_1(how):
    send = dist.send

    def spoiled(tensor, destination, group):
        if (os.environ["RANK"], destination) != ("2", 1):
            return send(tensor, destination, group)
        return threading.Event().wait() if how == "hangs" else send(0 * tensor, destination, group)

    dist.send = spoiled
