import sys
from multiprocessing.connection import Connection

from lorapipe.rewards.worker import serve

serve(Connection(int(sys.argv[1])))
