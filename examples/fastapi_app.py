"""Takes orders onto disk, for `worker.py`. Run it as: uvicorn fastapi_app:app --workers 3"""

from contextlib import asynccontextmanager
from decimal import Decimal
from uuid import UUID

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

from reservoir import AsyncReservoir, Limits, ReservoirError


class Order(BaseModel):
    id: UUID
    total: Decimal


@asynccontextmanager
async def lifespan(app: FastAPI):
    limits = Limits(max_pending_rows=200)
    async with await AsyncReservoir.open("orders.db", limits=limits) as buffer:
        yield {"buffer": buffer}


app = FastAPI(lifespan=lifespan)
app.add_exception_handler(ReservoirError, lambda _, error: Response(*error.response()))


@app.post("/orders", status_code=202)
async def take(order: Order, request: Request):
    receipt = await request.state.buffer.append(order, key=str(order.id))
    return {"seq": receipt.seq}
