"""Takes orders onto disk, for `worker.py`. Run it as: gunicorn flask_app:app --preload -w 3"""

from flask import Flask, request

from reservoir import Limits, Reservoir, ReservoirError

buffer = Reservoir.open("orders.db", limits=Limits(max_pending_rows=200))

app = Flask(__name__)
app.register_error_handler(ReservoirError, ReservoirError.response)


@app.post("/orders")
def take():
    receipt = buffer.append(request.get_json(), key=request.headers.get("Idempotency-Key"))
    return {"seq": receipt.seq}, 202
